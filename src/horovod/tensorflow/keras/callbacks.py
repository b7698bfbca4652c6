from roundel.keras.callbacks import *
