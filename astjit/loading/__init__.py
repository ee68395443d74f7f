"""From an exported model back to Python: `astjit.load` and `astjit.create_predictor`."""

LOADED_MODEL = "<loaded model "  # how the file name of generated code starts
SUFFIXES = (".json", ".pdmodel")  # of a program's file, in order of preference
WEIGHTS_SUFFIX = ".pdiparams"
