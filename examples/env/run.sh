#!/bin/sh -e
# Your own Gymnasium env, Φ and loss: a sweep, then a five-seed figure in runs/study/figures.
ctrl-rl sweep sweep.yaml
ctrl-rl experiment study.yaml
