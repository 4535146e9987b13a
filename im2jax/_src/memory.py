"""`keep_memory`: stops glibc from returning freed memory to the system between calls."""

import ctypes
import platform

from im2jax._src.jax_compat import sources

# mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_TUNABLES = (
  "glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000"
)


def keep_memory() -> bool:
  """Makes glibc keep the memory that a compiled call frees, so later calls avoid page faults.

  XLA:CPU allocates all of a call's temporaries as one block, and above 32 MiB glibc maps that block
  anew each time. This function acts on the whole process, whose memory then stays at its peak. Call
  it before JAX's first computation, and before any thread starts.

  Returns:
    Whether it took effect. Without glibc it does nothing. If it is called too late, it warns.
  """
  if platform.libc_ver()[0] != "glibc":
    return False
  libc = ctypes.CDLL(None)
  if _count_arenas(libc) > 1:  # Only the first arena can keep a large block.
    sources.warn(
      "im2jax.keep_memory came too late: JAX or another thread has already started. Call it at the "
      f"top of the program. In a notebook, start Python with GLIBC_TUNABLES={_TUNABLES}",
      UserWarning,
    )
    return False
  never = -1
  settings = ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, never))
  return all(libc.mallopt(parameter, value) for parameter, value in settings)


def _count_arenas(libc: ctypes.CDLL) -> int:
  text, size = ctypes.c_char_p(), ctypes.c_size_t()
  libc.open_memstream.restype = ctypes.c_void_p
  stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
  libc.malloc_info(0, stream)
  libc.fclose(stream)
  count = (text.value or b"").count(b"<heap nr=")
  libc.free(text)
  return count
