"""Annotations, meshes, and how the two place arrays on devices."""

from zoo._sharding.annotations import (
    ROUNDS,
    Leaf,
    annotate,
    is_shaped,
    map_modules,
    matching,
    param,
    parts_of,
    path_name,
    shape_of,
    split_of,
    splits_of,
    stacked_field,
    statistic_field,
    walk,
    weights_in,
)
from zoo._sharding.batch import (
    as_arrays,
    batch_axes,
    batch_sharding,
    batch_size,
    checked_batch,
    constrain_batch,
    constrain_results,
    lengths_of,
    listed_lengths,
    narrowed,
    place_batch,
    shard_batch,
)
from zoo._sharding.cluster import has_tpu, in_cluster
from zoo._sharding.constraints import (
    constrain,
    constrain_sequence,
    constrain_spec,
    constrain_to,
    gathered,
)
from zoo._sharding.explicit import left_to_the_compiler
from zoo._sharding.hosts import init_distributed, on_first_host, rows_of_this_host
from zoo._sharding.layouts import (
    FSDP_MIN_MATRIX,
    Groups,
    Placement,
    array_shardings,
    arrays_in,
    count_of,
    idle_axes,
    layout,
    resolve,
    shardings_of,
    to_spec,
    usable_axes,
    warn_idle_axes,
    with_arrays,
)
from zoo._sharding.mesh import (
    COMMON_AXES,
    adopt_mesh,
    ambient_sizes,
    any_mesh,
    describe,
    factorings,
    is_tracing,
    make_mesh,
    mesh_from,
    parse_sizes,
    sizes_of,
    use_cpu_devices,
)
from zoo._sharding.placement import (
    check_alive,
    constrain_tree,
    init_from,
    init_sharded,
    is_key,
    mesh_of,
    place_copies,
    put,
    shard,
    to_host,
)
from zoo._sharding.showing import (
    format_bytes,
    format_shape,
    format_spec,
    mesh_picture,
    shard_shape,
    show,
    weights_table,
)
from zoo._sharding.split import (
    AXES,
    BATCH_AXES,
    COLUMN,
    REPLICATED,
    ROW,
    STAGE_AXIS,
    Split,
    check_split,
    rank_error,
)
