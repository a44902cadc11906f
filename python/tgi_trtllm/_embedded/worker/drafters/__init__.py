"""Guesses the next few tokens, so that one step of the model can confirm several."""
