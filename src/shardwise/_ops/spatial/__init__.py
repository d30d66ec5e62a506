"""This package has the ops in which each result reads a window of rows: convolutions, pools, resizing and pads.

Near a cut, a window needs rows of other ranks, the *halo*. Each op describes the rows that its results read by a
`HaloSpec` for each split dim (`_layout/halo.py`), and `windows.Windows` turns those into one exchange and the layout of
the result. The op then takes one of three routes:

- The simple route joins the piece with its halo, runs torch's op without padding, and leaves backward to autograd.
  `patches` (unfold, fold and pixel shuffle) and the reflecting and circular pads in `padding` take it.
- The stencil route avoids that copy, and overlaps the exchange with the kernel. `convolution`, `pooling`, and
  `resampling` by a power of two each describe their kernel in a `Stencil`. `stencil` plans how it runs on this rank,
  and `stencil_autograd` runs the plan. If a pad comes first, it leaves its piece in a `halo_buffer` with spare rows,
  into which the convolution receives its halo.
- The route by `taps` serves windows whose place depends on the global row, so that torch's op on a piece would compute
  something else. `adaptive` pooling and the rest of `resampling` read a halo and then form weighted sums of its rows.

Two kinds of op have no fixed windows. `grid_sampling` fetches the rows that its grid reaches, as a look-up does.
`custom_padding` runs a user's own padding function as one exchange, once `padding_map` has traced what it does.
"""
