#!/bin/sh -e
# Your own equations: solve, prove, export, and run the C.
ctrl-rl solve levitator.py:plant --out runs/ball
ctrl-rl certify runs/ball
ctrl-rl export runs/ball
cc -O2 -I runs/ball loop.c runs/ball/controller.c -lm -o runs/loop
runs/loop
