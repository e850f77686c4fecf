"""A tiny model of each family: its model_type, and its changes to the usual config.json. ... drops a key."""

from tests.models.tiny_frontier import FRONTIER
from tests.models.tiny_linear import LINEAR

TINY_FAMILIES = {
    **FRONTIER,
    **LINEAR,
}
