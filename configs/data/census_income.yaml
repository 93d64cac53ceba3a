# Census-Income (KDD) (US Census Bureau, UCI; CC BY 4.0), with its usual two tasks.
# One task alone: data.labels.never_married=null
_target_: recsys.data.CensusIncome
folder: census-income
downloads:
  - url: https://archive.ics.uci.edu/static/public/117/census+income+kdd.zip
split: random
columns: [age, worker_class, industry_code, occupation_code, education, wage_per_hour, enrolled,
  marital_status, industry, occupation, race, hispanic_origin, sex, union_member,
  unemployment_reason, employment, capital_gains, capital_losses, dividends, tax_filer,
  previous_region, previous_state, household_detail, household_summary, instance_weight,
  migration_msa, migration_region, migration_within_region, same_house, migration_sunbelt,
  employer_size, family_under_18, father_birth_country, mother_birth_country, birth_country,
  citizenship, self_employed, veteran_questionnaire, veteran_benefits, weeks_worked, year, income]
labels:
  income: {positive: "50000+"}
  never_married: {column: marital_status, positive: Never married}
ids: [worker_class, industry_code, occupation_code, education, enrolled, industry, occupation, race,
  hispanic_origin, sex, union_member, unemployment_reason, employment, tax_filer, previous_region,
  previous_state, household_detail, household_summary, migration_msa, migration_region,
  migration_within_region, same_house, migration_sunbelt, family_under_18, father_birth_country,
  mother_birth_country, birth_country, citizenship, self_employed, veteran_questionnaire,
  veteran_benefits, year]
numbers: [age, wage_per_hour, capital_gains, capital_losses, dividends, employer_size, weeks_worked]
# Neither label's column is a feature, even when one task is left out.
infer: false
