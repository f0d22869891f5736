from .conversion import convert as convert
from .datamodule import ShardDataModule as ShardDataModule
from .episode import Episode as Episode
from .errors import InputError as InputError
from .recipes.table import load_recipe as load_recipe
from .shards.reader import read_episodes as read_episodes
from .sources.arrays import write_episodes as write_episodes
