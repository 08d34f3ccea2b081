"""Changes of weights that keep the float function: what reads some channels undoes what their writers now do."""
