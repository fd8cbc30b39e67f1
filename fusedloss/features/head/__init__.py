"""The linear head: a last layer and its loss, computed in chunks so that the prediction never exists whole."""
