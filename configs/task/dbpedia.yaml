# promptopt train task=dbpedia
# Encyclopedia topics, 14 classes (Zhang et al. 2015).
name: dbpedia
labels: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13]
words: [Company, Education, Artist, Sports, Office, Transportation, Building, Natural, Village, Animal, Plant, Album, Film, Written]
masked_template: '{prompt} {mask} : {text}'
manual: Category
folder: dbpedia
hub:
  id: fancyzhx/dbpedia_14
  text: content
  label: label
  values: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13]
