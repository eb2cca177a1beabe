"""The addresses of tensors on a device that has buffers rather than pointers.

Host code checks and passes tensors by address on every target. Here an address is a buffer's number and an offset, and
the launcher, in Python or in JavaScript, finds the buffer.
"""

OFFSET_BITS, WORD_BYTES = 40, 4
# The number of the buffer that holds the tensors for which a kernel has no binding left. The others have higher ones,
# so no address is one of the host's.
GATHERED = 2**22
GATHER_FUNCTION = "attn_tune.gather"  # takes an address, and gives its offset in that buffer, or -1 for null
# For signatures with no scratch. These give a buffer's number: of so many floats, and of the given int32 values.
SCRATCH_FUNCTION, TABLE_FUNCTION = "attn_tune.scratch", "attn_tune.table"
