"""Matrices only: factorisations, updates, spectra and error estimates.

NumPy and SciPy each ship a BLAS with its own threads, and alternating between the two stalls
both for milliseconds. So products go through NumPy, which the caller's code uses too. SciPy's
LAPACK is called only on blocks too small to start threads, and for QR, which runs long enough
to hide one switch.
"""
