# Criteo's click logs as published: tab-separated, plain or gzip (CC BY-NC-SA 4.0).
# Fetch them yourself, then: data=criteo data.path=/data/criteo/day_0.gz
_target_: recsys.data.PublicSet
folder: criteo-terabyte-sample
path: sample.tsv
columns: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13, C1, C2, C3, C4, C5, C6, C7,
  C8, C9, C10, C11, C12, C13, C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
label: label
numbers: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
ids: [C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13, C14, C15, C16, C17, C18, C19, C20,
  C21, C22, C23, C24, C25, C26]
