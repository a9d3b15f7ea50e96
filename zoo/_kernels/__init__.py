"""Each computation as a plain reference, beside the forms that are tuned for some hardware."""

from zoo._kernels.attention.blockwise import (
    Places,
    Ring,
    attend_blocks,
    block_size,
    sinks_of_queries,
    soft_capped,
)
from zoo._kernels.attention.dense import attend_densely, softmax_over
from zoo._kernels.attention.forms import (
    BLOCKWISE,
    LONGEST_DENSE,
    Implementation,
    attend,
    check_implementation,
    fuses_over_context,
    is_fused,
)
from zoo._kernels.attention.stand_in import standing_in_for_cudnn
from zoo._kernels.attention.vendors import BY_PLATFORM, FUSED, or_portable
from zoo._kernels.attention.visibility import PADDING, Pattern, Segments, Visibility
from zoo._kernels.broadcast import add_bias, add_shared, expand_to_rank, take_rows, widened
from zoo._kernels.convolution import convolve, convolve_in_time, relu_and_pool
from zoo._kernels.cpu.loops import before_update, step_loop, unstack_for_decoding
from zoo._kernels.delta import FORGET, Steps, delta_rule
from zoo._kernels.dense import project
from zoo._kernels.experts.mixing import (
    Experts,
    Gating,
    Routed,
    kernel_name,
    mix_densely,
    mix_in_groups,
)
from zoo._kernels.label_loss import cross_entropy, map_in_chunks, sum_in_chunks
from zoo._kernels.leading import with_vmap_dimensions
from zoo._kernels.marks import (
    cost_in,
    kernel_in,
    kernel_named,
    real_share_in,
    running_share,
    share_in,
)
from zoo._kernels.padding import pad_to_multiple
from zoo._kernels.per_device import on_each_device
from zoo._kernels.precision.modules import (
    as_computed,
    cast_weights,
    in_precision,
    kept_wide,
    taking_any_type,
)
from zoo._kernels.precision.products import is_half, with_rounded_products
from zoo._kernels.primitives import function_of, jaxprs_in, varying_axes
from zoo._kernels.quantized.rounding import rounded
from zoo._kernels.quantized.weight import Quantized, as_dense, is_quantized
from zoo._kernels.recompute import (
    Remat,
    check_remat,
    per_example,
    rematerialised,
    saving_only_inputs,
    saving_only_products,
)
from zoo._kernels.selector import (
    Form,
    current_form,
    tuned_form,
    tuned_kernels,
    using,
    without_fused_kernels,
)
