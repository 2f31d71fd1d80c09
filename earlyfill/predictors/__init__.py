"""A predictor tells how likely a text is to be sent, and how it may end."""
