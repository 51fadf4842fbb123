// Shows /openapi.json in Swagger UI. That document needs a key where the server has any, so the page may ask for one.

const form = document.querySelector("form");
const input = form.querySelector("input");
const problem = document.querySelector("[role=alert]");

async function show(key) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch("openapi.json", { headers }).catch(() => null);
  if (response?.ok) {
    const ui = SwaggerUIBundle({
      spec: await response.json(),
      domNode: document.querySelector("main"),
      validatorUrl: null,
      onComplete: () => key && ui.preauthorizeApiKey("bearer", key),
    });
    form.hidden = true;
    problem.textContent = "";
  } else if (response?.status === 401) {
    form.hidden = false;
    input.focus();
    problem.textContent = key ? "The server does not know this key." : "";
  } else {
    problem.textContent = "The server did not give its list of routes. Reload the page to try again.";
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  show(input.value.trim());
});
show("");
