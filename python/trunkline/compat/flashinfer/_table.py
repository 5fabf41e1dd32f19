"""FlashInfer's CSR page table."""

from typing import NamedTuple

from torch import Tensor


class Table(NamedTuple):
    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor
    qo_indptr: Tensor | None = None
    """None: one query token for each request."""

    @property
    def requests(self) -> int:
        return self.last_page_len.shape[0]

    def lengths(self, page_size: int) -> Tensor:
        # In 64 bits, so that a wild offset cannot wrap round to a valid length.
        pages = self.indptr.long().diff()
        return ((pages - 1) * page_size + self.last_page_len).where(pages != 0, 0)

    def check_shapes(self) -> None:
        for name, array in zip(self._fields, self, strict=True):
            if array is None:
                continue
            if not isinstance(array, Tensor) or array.is_floating_point() or array.ndim != 1:
                raise TypeError(f"{name} is {array!r}. Give a vector of int32, as a tensor.")
        for name, offsets in (("indptr", self.indptr), ("qo_indptr", self.qo_indptr)):
            if offsets is not None and len(offsets) != self.requests + 1:
                raise ValueError(
                    f"{name} has {len(offsets)} entries, and last_page_len has {self.requests}. "
                    f"Give {name} one more than there are requests."
                )

    def check_fits(self, buffers: "Table") -> None:
        if self.requests != buffers.requests:
            raise ValueError(
                f"last_page_len has {self.requests} requests, but with use_cuda_graph the buffers "
                f"fix the batch size at {buffers.requests}. Pad the batch with empty requests."
            )
        if len(self.indices) > len(buffers.indices):
            raise ValueError(
                f"indices has {len(self.indices)} entries, but its buffer holds "
                f"{len(buffers.indices)}. Give the wrapper a larger buffer."
            )
