"""Whatever a function computes from t alone, evaluated in torch for many times at once, as tables for a kernel.

`split` parts a tape into the calls on t alone and the rest. `columns` makes the first again at many times. `follow`
finds what Python does with a value that it has read from t. `cases` puts these together.
"""
