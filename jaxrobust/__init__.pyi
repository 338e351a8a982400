from . import attacks as attacks
from . import linear as linear
from . import losses as losses
from . import metrics as metrics
from . import nets as nets
from . import report as report
from . import training as training
from .attacks import AttackResult as AttackResult
from .errors import InputError as InputError
from .errors import JaxRobustError as JaxRobustError
from .errors import TrainingDiverged as TrainingDiverged
from .evaluate import accuracy as accuracy
from .evaluate import predict as predict
from .evaluate import run_attack as run_attack
from .io.data import load_data as load_data
from .io.models import load_model as load_model
from .io.models import load_net as load_net
from .io.models import save_net as save_net
from .model import Model as Model
from .model import as_model as as_model
from .threats import L1 as L1
from .threats import L2 as L2
from .threats import Linf as Linf
from .threats import Threat as Threat
from .training import train as train

__version__: str
