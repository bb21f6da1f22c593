import pytest

from layerscope._util.loss_names import loss_first, loss_name, validation_loss_name

TRAINING = "loss Loss train/loss Loss/train train_loss training_loss loss/train train/loss_step"
HELD_OUT = "val_loss eval/loss Loss/val valid_loss Loss/validation test_loss val/loss_epoch valLoss"
OTHER = "loss/0 loss_scale train_loss_epoch epoch_loss avg_loss kl_loss d_loss val_acc 损失_loss"


@pytest.mark.parametrize("name", f"{TRAINING} {HELD_OUT} {OTHER}".split())
def test_a_name_is_the_loss_or_the_validation_loss_or_neither(name):
    assert (loss_name([name, "lr"]) == name) == (name in TRAINING.split())
    assert (validation_loss_name([name, "lr"]) == name) == (name in HELD_OUT.split())


def test_the_best_of_several_names_is_chosen():
    assert loss_name(["train/loss_step", "loss", "logged_loss"]) == "loss"
    assert loss_name(["train_loss", "train_loss_step", "train_loss_epoch"]) == "train_loss_step"
    # Hugging Face's Trainer logs `train_loss` once, as the average of the whole training.
    assert loss_name(["train_loss", "logged_loss"]) == "logged_loss"
    assert (
        validation_loss_name(["test_loss", "val_loss_step", "val_loss_epoch"]) == "val_loss_epoch"
    )
    assert loss_first(["val_loss", "train/loss", "acc"]) == ["train/loss", "acc", "val_loss"]
