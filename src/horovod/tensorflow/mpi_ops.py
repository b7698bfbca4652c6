from roundel.tensorflow import *
