from roundel.mxnet import *
