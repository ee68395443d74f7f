"""Products with a frozen weight in int8 or bfloat16.

`formats` says how the numbers lie in memory. `weights` packs a weight once, and `rows` rounds the left operand in each
run. `product` shares the work out to the `tiles`, which narrow convolutions use too.
"""
