# promptopt train --config tickets.yaml
task:
  template: "{text} {prompt} {mask} ."
  manual: This is about
  words:
    Shipping & delivery: [shipping, delivery]
    Billing: [billing, payment]
    Returns & refunds: [returns, refunds]
    Account access: [login, passwords]
    Account deletion: [deletion, privacy]
    Bug report: [bugs, crashes]
    Product question: [products, sizing]
    Feature request: [features, suggestions]
data:
  train: tickets.csv
  text: ticket
  label: category
budget:
  queries: 6000
