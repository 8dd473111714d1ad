# promptopt train workers=none
# The task LM runs in this process.
name: none
