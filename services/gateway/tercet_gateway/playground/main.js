import { startChat } from "./chat.js";
import { startDecisions } from "./decisions.js";
import { lookAtFleet } from "./fleet.js";
import { startKeyForm } from "./key-form.js";
import { lookAtModels } from "./models.js";
import { poll } from "./poll.js";
import { startSettings } from "./settings.js";
import { startViews } from "./views.js";

startViews();
startKeyForm();
startSettings();
startChat();
startDecisions();
poll(lookAtModels);
poll(lookAtFleet);
