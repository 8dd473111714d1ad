# promptopt train workers=ray
# The task LM runs on Ray actors, here or on a cluster. Needs the `ray` extra.
name: ray
