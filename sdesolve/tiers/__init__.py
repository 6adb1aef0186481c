"""The ways to run a step function, named as `explain` names them, and the choice between them."""
