"""Continues a prompt of token ids: python decode.py FOLDER|PRESET ID..."""

import argparse
import sys

import everkernel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("prompt", type=int, nargs="+")
arguments = parser.parse_args()

try:
    runtime = everkernel.Runtime()  # The GPU if there is one.
    model = everkernel.Model.load(runtime, arguments.model)
    decoder = everkernel.Decoder(model)
    for token in decoder.generate(arguments.prompt, max_tokens=16, temperature=0.7, seed=1):
        print(token.id, flush=True)
except everkernel.Error as error:
    sys.exit(str(error))
