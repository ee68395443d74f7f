"""Matrix products.

`picking` and `forms` restate them. `matmul` computes any, with the help of `dots`. The others are faster for one case:
`matvec`, `idle_rows`, and with a frozen weight `streaming`, `linear` with its `pairing`, and `narrow`.
"""
