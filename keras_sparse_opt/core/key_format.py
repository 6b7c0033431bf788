"""Keys, and where a table of them puts each. Saved models rely on all of this staying as it is.

A key is the 64 bits of an id, with the sign bit flipped, as two int32s: the low half first. So a
pair of zeros, which is the padding, stands for an id that nobody has.
"""

import numpy as np
import xxhash
from keras import ops

from keras_sparse_opt.core.tensors import Tensor

PADDING_ID = -(2**63)
# The unsigned 2**63 has the padding's bits, so it takes the hash of its digits.
ID_OF_2_TO_THE_63 = int(np.uint64(xxhash.xxh3_64_intdigest(b"%d" % 2**63)).view("int64"))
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


def look_like_ids(pairs: Tensor) -> Tensor:
    """Whether a few supposed keys are pairs of plain ids. It takes NumPy's array or any tensor.

    A key's second half is a hash, or near the least int32. So it asks whether hashes would all be
    this small less than once in 2**32 batches.
    """
    module = np if isinstance(pairs, np.ndarray) else ops
    if module is np and pairs[:, 1].min(initial=0) < -1:  # as in nearly every batch of keys
        return False
    low, high, places = pairs[:, 0], pairs[:, 1], module.cumsum(module.ones_like(pairs[:, 0]))
    is_same = module.equal(low[:, None], low) & module.equal(high[:, None], high)
    is_new = ~module.any(is_same & (places < places[:, None]), axis=1) & (high > 0)
    count, largest = module.sum(module.where(is_new, 1, 0)), module.max(high, initial=0)
    is_unlikely = ((count >= 4) & (largest < 2**24)) | ((count >= 8) & (largest < 2**28))
    return is_unlikely & module.all(high >= -1)


def may_be_hashes(keys: np.ndarray) -> bool:
    """Whether any of a table's keys is of an id beyond 2**48, as nearly every string's is."""
    high = keys[keys.any(axis=1), 1].astype("int32") ^ np.int32(-(2**31))
    return bool(((high >= 2**16) | (high < -(2**16))).any())
