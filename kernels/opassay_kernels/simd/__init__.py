"""Vector loops for the CPU, written in Python and compiled by LLVM for the processor at hand.

The vectors are explicit, so the speed does not depend on what an auto-vectoriser makes of a loop: one
`Floats` of 16 lanes is one AVX-512 register, two of AVX2 or four of NEON.
"""
