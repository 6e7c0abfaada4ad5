import pytest

from jaxsgd.training.metrics import direction

NAMES = {
    1: "train_loss val_dice_loss accuracy_set_mse val_error_rate grad_norm grad_norm.0.w "
    "val_cross_entropy full_squared_distance val_error_top5 val_perplexity",
    -1: "high_risk_dice norm_return low_loss_accuracy val_f1_score val_f1_macro val_recall_at_5 "
    "error_cases_AUC val_log_likelihood",
    None: "high_risk_score high_loss_kappa val_acc_norm val_loss_reduction val_neg_log_likelihood "
    "val_one_minus_accuracy val_entropy val_accuracy_gap high_risk_rate",
}  # fmt: skip


@pytest.mark.parametrize(("name", "sign"), [(x, s) for s, xs in NAMES.items() for x in xs.split()])
def test_the_end_of_a_name_gives_the_direction_or_else_the_user_must(name, sign):
    if sign is None:
        with pytest.raises(ValueError, match='mode="max"'):
            direction(name)
    else:
        assert direction(name) == sign
    assert direction(name, "max") == -1
