//! The OpenAPI description, generated from the wire types, and a page that browses it.

use axum::Router;
use utoipa::OpenApi;
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::{anthropic, openai, responses, sagemaker, tgi, triton};
use crate::Generator;

#[derive(OpenApi)]
#[openapi(info(
    title = "tgi-trtllm",
    description = "Text generation. In every request, unknown fields are ignored and null means \
        absent. An option that the running backend cannot honour is refused by name."
))]
struct Api;

pub(super) fn routes() -> Router<Generator> {
    let api = Api::openapi()
        .merge_from(tgi::Api::openapi())
        .merge_from(openai::Api::openapi())
        .merge_from(responses::Api::openapi())
        .merge_from(anthropic::Api::openapi())
        .merge_from(triton::Api::openapi())
        .merge_from(sagemaker::Api::openapi());
    // By default the page sends the description's address to a public validator.
    let config = Config::default().use_base_layout().validator_url("none");
    let page = SwaggerUi::new("/docs").config(config);
    page.url("/api-doc/openapi.json", api).into()
}
