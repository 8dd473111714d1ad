# promptopt train tracker=tensorboard
# TensorBoard event files, in the run folder.
name: tensorboard
