# promptopt train --config inbox.yaml
task:
  labels:
    - Shipping & delivery
    - Billing
    - Returns & refunds
    - Account access
    - Account deletion
    - Bug report
    - Product question
    - Feature request
  descriptions:
    Account access: The customer cannot log in, or has trouble with a password.
    Bug report: Something in the app or on the site is broken.
    Product question: The customer asks about a product before buying it.
    Feature request: The customer wishes that we offered something new.
data:
  unlabelled: tickets.csv
  test: checked.csv
