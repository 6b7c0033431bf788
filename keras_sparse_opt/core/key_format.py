"""Keys, and where a table of them puts each. Saved models rely on all of this staying as it is.

A key is the 64 bits of an id, with the sign bit flipped, as two int32s: the low half first. So a
pair of zeros, which is the padding, stands for an id that nobody has.
"""

import numpy as np
import xxhash

PADDING_ID = -(2**63)
BUCKET = 16  # the places in one

# A key that has no row yet is counted in one int32: a fingerprint of it, times 256, plus its count.
FINGERPRINTS, COUNTS, REFUSED = 2**23, 256, 255

# A key has four hashes: for its two buckets, for the bucket of its count, and for its fingerprint.
# Each is the sum of one of these numbers for each of its bytes, which needs no op that an export
# lacks, and can't overflow.
TABULATION = np.array(
    [xxhash.xxh3_64_intdigest(index.to_bytes(2, "little")) >> 36 for index in range(8 * 256 * 4)],
    "int32",
).reshape(8 * 256, 4)
