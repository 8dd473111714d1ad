# promptopt train learner=fitted_q
# Fits Q-values to every sample so far, and follows their soft policy. It is the default of the recipes taught, head and chat.
name: fitted_q
# Its targets carry no sampling noise, so it takes larger steps than the others.
lr: 1.5e-3
updates: 3
