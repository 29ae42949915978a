"""Where Triton's interpreter is mended to cast as a card does."""

import subprocess
import sys

import pytest

from .support import environment

CASTS = """
import torch, triton, triton.language as tl
from autoresearch.backends.cuda_triton.interpreter import _mend_narrow_floats

_mend_narrow_floats()

@triton.jit
def there_and_back(x, y, KIND: tl.constexpr, MODE: tl.constexpr):
    at = tl.arange(0, 1 << 16)
    tl.store(y + at, tl.load(x + at).to(KIND, fp_downcast_rounding=MODE).to(y.dtype.element_ty))

def cast(x, kind, mode=None):
    there_and_back[(1,)](x, y := torch.empty_like(x), kind, mode)
    return y

def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)

every = torch.arange(1 << 16).to(torch.int16)
halves = every.view(torch.float16)
for x in (halves, every.view(torch.bfloat16), halves.float() * 1.0001):
    for kind, own in ((tl.float8e4nv, torch.float8_e4m3fn), (tl.float8e5, torch.float8_e5m2)):
        most = torch.finfo(own).max
        same(cast(x, kind), x.float().clamp(-most, most).to(own).to(x.dtype))

x = halves.nan_to_num().float()
same(cast(x, tl.bfloat16, "rtz"), (x.view(torch.int32) & -0x10000).view(torch.float32))
same(cast(x, tl.float8e5, "rtz"), (x.half().view(torch.int16) & -0x100).view(torch.half).float())
"""


@pytest.mark.triton
@pytest.mark.slow
def test_every_half_is_cast_to_a_narrow_float_as_torch_casts_it(tmp_path):
    (script := tmp_path / "casts.py").write_text(CASTS)
    variables = environment(TRITON_INTERPRET="1")
    done = subprocess.run([sys.executable, script], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
