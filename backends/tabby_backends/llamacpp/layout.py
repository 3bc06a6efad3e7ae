"""Lists the ways to lay out a model's memory beside its weights, from the largest to the smallest."""

from msgspec import Struct, structs

from tabby_backends.llamacpp import LlamaCppSettings
from tabby_core.stepping.settings import Sizes

SNAPSHOTS = 3  # Each lets one drafted token be undone, and takes the memory of a whole recurrent state in every slot.
FEW_SPARE_SLOTS = 2
SMALLER_BATCHES = (4, 2)  # The last makes four slots in all, which is what llama-server has.


class Traits(Struct, frozen=True):
    """What a model's memory depends on, apart from its size."""

    is_recurrent: bool  # wholly or in some layers
    window: int  # the tokens in its sliding window, or 0
    has_head: bool  # the file has a multi-token prediction head that llama.cpp can run


class Layout(Struct, frozen=True):
    """The sizes and the extras with which a model is loaded."""

    sizes: Sizes
    snapshots: int = 0  # copies of a recurrent state, by which llama.cpp can undo a short draft
    # Whether the layers that have a sliding window get a cache as long as the others', and not one window a slot.
    full_window_cache: bool = True
    with_head: bool = False

    def losses(self, wanted: "Layout") -> list[str]:
        """Name what this layout lacks of the wanted one, apart from tokens."""
        losses = {
            f"{self.sizes.slots} slots for {self.sizes.batch} requests at once": self.sizes.slots < wanted.sizes.slots,
            "a short cache for its sliding window": wanted.full_window_cache and not self.full_window_cache,
            "no snapshots for drafts": self.snapshots < wanted.snapshots,
            "no prediction head": wanted.with_head and not self.with_head,
        }
        return [loss for loss, applies in losses.items() if applies]


def layouts(wanted: Sizes, traits: Traits, settings: LlamaCppSettings) -> list[list[Layout]]:
    """Return a list of ever smaller layouts for each length of context, with the longest first."""
    return [_with_fewer_extras(sizes, traits, settings) for sizes in wanted.fallbacks(settings)]


def _with_fewer_extras(sizes: Sizes, traits: Traits, settings: LlamaCppSettings) -> list[Layout]:
    """Return layouts for one length of context, each of which gives up one more thing than the one before."""
    few_spares = structs.replace(sizes, spare_slots=FEW_SPARE_SLOTS)
    first_sizes = few_spares if traits.is_recurrent else sizes  # Such a model allocates a whole state for every slot.
    snapshots = SNAPSHOTS if settings.speculation else 0
    steps = [Layout(first_sizes, snapshots, with_head=traits.has_head and settings.may_use_head)]

    def give_up(**changes: object) -> None:
        steps.append(structs.replace(steps[-1], **changes))

    is_default_batch = settings.max_batch_size == LlamaCppSettings().max_batch_size  # a chosen size is kept
    fewer_slots = [structs.replace(few_spares, batch=batch) for batch in SMALLER_BATCHES] if is_default_batch else []
    if traits.is_recurrent:
        if fewer_slots:
            give_up(sizes=fewer_slots[0])
        give_up(snapshots=0)
        for smaller in fewer_slots[1:]:
            give_up(sizes=smaller)
    elif traits.window:
        for smaller in (sizes, few_spares, *fewer_slots):
            # Slots share nothing in the short cache, so it must have room for all their windows and for a pass.
            if (traits.window + 1) * smaller.slots + smaller.chunk < smaller.cache:
                give_up(sizes=smaller, full_window_cache=False)
    if settings.draft_mode != "mtp":  # that mode demands the head
        give_up(with_head=False)
    return list(dict.fromkeys(steps))  # without the steps that changed nothing
