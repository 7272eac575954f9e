"""The collectives, at Accelerate's import path."""

from nbaccel import _absent
from nbaccel._helpers.structures import concatenate as concatenate
from nbaccel._helpers.structures import convert_to_fp32 as convert_to_fp32
from nbaccel._helpers.structures import find_batch_size as find_batch_size
from nbaccel._helpers.structures import recursively_apply as recursively_apply
from nbaccel._operations import broadcast as broadcast
from nbaccel._operations import broadcast_object_list as broadcast_object_list
from nbaccel._operations import gather as gather
from nbaccel._operations import gather_object as gather_object
from nbaccel._operations import pad_across_processes as pad_across_processes
from nbaccel._operations import reduce as reduce
from nbaccel._runtime.nested import send_to_device as send_to_device

_absent.explain(globals())
