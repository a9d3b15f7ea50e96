"""Errors, questions about users' code, and files: on a disk, in a bucket or on the hub."""

from zoo._base.allocator import keep_freed_memory
from zoo._base.errors import (
    MALFORMED,
    ShardingWarning,
    UsageError,
    changes,
    check_count,
    check_function,
    check_number,
    first_few,
    interpreting,
    plural,
    printable,
    warn,
    without_orbax_deprecations,
)
from zoo._base.hub import ADAPTER_CONFIG, INDEX, WEIGHTS, Repository, UnavailableError
from zoo._base.inspection import declares, defining_class, inherits, needs, position_of, takes
from zoo._base.json import BeyondLimitsError, parse_json, read_json
from zoo._base.lock import only_writer
from zoo._base.loss import Loss
from zoo._base.sizes import power_of_two
from zoo._base.staging import plan_in_force, staged
from zoo._base.storage import (
    absolute,
    as_named,
    check_can_write_to,
    check_readable,
    files_in,
    forget_listings,
    in_bucket,
    is_link,
    is_occupied,
    naming_damage,
    open_bytes,
    path_of,
    readable,
    remove,
    scratch,
    upload,
    write_whole,
)
from zoo._base.text import LONGEST_ROW, read_text, row_too_long, text_blocks, text_lines
from zoo._base.variants import MethodWrapper, mark_of, marked, plain_class, with_fields
