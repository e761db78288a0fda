"""`nybble.QuantizedTensor` as an object."""

import numpy as np
import pytest
import torch

import nybble

pytestmark = pytest.mark.cpu_only


def test_it_moves_between_devices_and_is_no_array():
    q = nybble.quantize(torch.randn(4, 32), "nvfp4")

    moved = q.to("meta")

    assert (q.device.type, moved.device.type, moved.stored_global.device.type) == ("cpu", "meta", "meta")
    with pytest.raises(nybble.ArgumentTypeError, match="dequantize"):
        np.asarray(q)
