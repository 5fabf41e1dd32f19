"""Training with `attn_implementation="trunkline"`."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from models import assert_close, small, tokens
from trunkline.integrations.transformers import generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Parcels for depot 14 leave from platform 3, unless the night train is late.",
    "Depot 5 closes at noon on Fridays.",
]


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gpt_oss"])
def test_gradients_with_padding_and_checkpointing(kind, device):
    model, ids = small(kind, device).train(), tokens(2, 14).to(device)
    model.activation_checkpointing_enable()

    def gradients(implementation, mask):
        model.set_attn_implementation(implementation)
        model.zero_grad()
        model(ids, mask, use_cache=False).logits[mask.bool()].square().mean().backward()
        return [x.grad for name, x in model.named_parameters() if "self_attn" in name]

    for rows in (["00011111111111", "11111111110000"], ["11001111101111", "11111111111111"]):
        mask = torch.tensor([list(map(int, row)) for row in rows], device=device)
        ours, expected = gradients("trunkline", mask), gradients("eager", mask)
        assert_close(*(torch.cat([x.flatten() for x in each]) for each in (ours, expected)))


def test_dropout_applies_in_training_only(device):
    model, ids = small("qwen3", device, attention_dropout=0.3), tokens(2, 9).to(device)
    model.set_attn_implementation("trunkline")

    def logits(seed):
        torch.manual_seed(seed)
        return model(ids).logits

    assert torch.equal(logits(0), logits(1))
    model.train()
    assert torch.equal(logits(0), logits(0)) and not torch.equal(logits(0), logits(1))
    with pytest.raises(ValueError, match=r"dropout=0\.3"):
        generate(model, ids, max_new_tokens=2)


def test_fine_tuning_follows_the_loss_curve_of_sdpa():
    batch = AutoTokenizer.from_pretrained(MODEL)(TEXTS, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    # Only these learn, so all that the curve shows has come through attention's backward pass.
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.split(".")[-2] in ("q_proj", "k_proj", "v_proj"))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    pretrained = [weight.detach().clone() for weight in weights]

    def curve(implementation):
        model.set_attn_implementation(implementation)
        for weight, values in zip(weights, pretrained, strict=True):
            weight.detach().copy_(values)
        optimizer, losses = torch.optim.SGD(weights, lr=0.05), []
        for _ in range(4):
            optimizer.zero_grad()
            loss = model(**batch, labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    ours = curve("trunkline")
    assert ours == pytest.approx(curve("sdpa"), rel=1e-4)
    assert ours[-1] < 0.8 * ours[0]
