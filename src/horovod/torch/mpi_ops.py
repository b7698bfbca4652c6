from roundel.torch import *
