"""`tercet eval`: scores a model's decisions on labelled examples."""
