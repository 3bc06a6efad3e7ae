"""Gives a conversation's documents to its chat template, or refuses them. This runs on a worker."""

from msgspec import structs

from tabby_core.api import ApiError, Conversation, GenerationRequest, SetupError
from tabby_core.models.model import Model


def with_documents(request: GenerationRequest, model: Model) -> GenerationRequest:
    """Return the request with its documents in the variable that transformers gives them to a template in."""
    conversation = request.prompt
    if not isinstance(conversation, Conversation) or not conversation.documents:
        return request
    try:
        chat = model.chat_with(conversation.template) if conversation.template else model.chat
    except SetupError as error:
        raise ApiError(str(error), param="prompt_template") from None
    if chat.probe is None or "documents" not in chat.probe.template.variables:
        message = f"the chat template of '{model.name}' prints no documents: put their text in a message"
        raise ApiError(message, param="documents", code="unsupported_parameter")
    variables = conversation.template_vars | {"documents": list(conversation.documents)}
    return structs.replace(request, prompt=structs.replace(conversation, template_vars=variables))
