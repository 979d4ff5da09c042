"""`python evaluation/evaluate_summarization.py`: the same as `evaluate_summarization`."""

import runpy
import sys

if __name__ == "__main__":
    del sys.path[0]  # This folder's modules would shadow others of the same name.
    sys.argv[1:1] = ["eval", "summarization"]
    runpy.run_module("mlxcluster", run_name="__main__")
