"""Fine-tuning: from a recipe and training families to a calibrated model directory.

`finetuning.run_training_job` is the entry point. It fits by `gradient_descent` or in
`closed_form`, and `selection` chooses on validation which model to write.
"""
