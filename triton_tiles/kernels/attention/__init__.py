"""Attention whose logits are any elementwise function of the scores. As in FlashAttention, no score is ever stored.

    attend              a program for each tile of queries   walks the keys, with an online softmax
    query_gradients     a program for each tile of queries   walks the keys again
    key_gradients       a program for each tile of keys      walks the queries

A mask is only one of that function's arguments, so no kernel knows its shape. But the forward pass sees which tiles'
weights vanish, and the backward pass leaves those out: half of them under a causal mask, and most under a window.
"""
