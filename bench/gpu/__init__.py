"""`python -m bench gpu`: everything that needs a GPU, in stages that can be run alone and resumed."""
