"""`task=custom`: the reward is a function that the user wrote."""
