# Adult (Becker and Kohavi, UCI; CC BY 4.0). Is the income above $50K?
_target_: recsys.data.PublicSet
folder: adult
downloads:
  - url: https://archive.ics.uci.edu/static/public/2/adult.zip
path: adult.data
test_path: adult.test
split: random
columns: [age, workclass, fnlwgt, education, education_num, marital_status, occupation,
  relationship, race, sex, capital_gain, capital_loss, hours_per_week, native_country, income]
label: income
label_positive: ">50K"
ids: [workclass, education, marital_status, occupation, relationship, race, sex, native_country]
numbers: [age, fnlwgt, education_num, capital_gain, capital_loss, hours_per_week]
features:
  age_bucket: {kind: buckets, column: age, buckets: 16}
  hours_bucket: {kind: buckets, column: hours_per_week, buckets: 12}
  # Particular amounts say much more than their size does.
  gain_bucket: {kind: buckets, column: capital_gain, buckets: 128}
  loss_bucket: {kind: buckets, column: capital_loss, buckets: 128}
