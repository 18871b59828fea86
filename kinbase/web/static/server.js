// Requests to the server. A failure is thrown as an Error whose message is for the user.

async function parseResponse(pendingResponse) {
  const response = await pendingResponse.catch(() => {
    throw new Error("The server does not answer: run `kinbase review` again.");
  });
  const result = await response.json();
  if (!response.ok) throw new Error(result.error);
  return result;
}

export const getJson = (path, query = {}) =>
  parseResponse(fetch(`${path}?${new URLSearchParams(query)}`));

export function postJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  return parseResponse(fetch(path, { method: "POST", headers, body: JSON.stringify(body) }));
}
